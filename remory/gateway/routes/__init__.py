"""A module for each group of routes. `app.API_ROUTERS` lists those that need a key."""
