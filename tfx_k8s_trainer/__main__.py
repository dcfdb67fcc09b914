"""`python -m tfx_k8s_trainer`: starts the command line in `_cli`."""

from tfx_k8s_trainer._cli import main

if __name__ == "__main__":
    main(prog_name="tfx-k8s-trainer")
