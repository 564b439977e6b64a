from vstore.cli import main

main()
