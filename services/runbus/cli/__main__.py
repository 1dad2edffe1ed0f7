from runbus.cli.main import main

main()
