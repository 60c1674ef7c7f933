"""What `remory proxy` asks its upstream before it starts, and the settings that follow."""
