from minivllm_cli.app import main

main()
