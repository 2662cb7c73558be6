"""The `minivllm` command. Modules here load torch only once a command needs it."""
