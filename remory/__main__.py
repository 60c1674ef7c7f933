from remory.cli.main import main

main()
