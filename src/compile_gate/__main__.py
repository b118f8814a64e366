from compile_gate.cli.app import main

main()
