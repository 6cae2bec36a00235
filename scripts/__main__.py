from scripts.cli.main import main

main()
