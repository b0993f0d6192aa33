from fbankd.cli import main

main()
