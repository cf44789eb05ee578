from pangusim.cli import main

main()
