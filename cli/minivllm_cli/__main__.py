"""The entry point. It imports late, so that even an early Ctrl-C prints no traceback."""

import sys

INTERRUPTED = 130


def main() -> None:
    try:
        from minivllm_cli.app import run_command

        status = run_command(sys.argv[1:])
    except KeyboardInterrupt:
        status = INTERRUPTED
    if status == INTERRUPTED:
        print("\nInterrupted.", file=sys.stderr)
    sys.exit(status)


if __name__ == "__main__":
    main()
