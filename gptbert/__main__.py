from gptbert.cli.main import main

main()
