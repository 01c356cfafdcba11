"""`python -m ringattn`, which is also how `torchrun -m` starts it."""

from ringattn.cli import main

if __name__ == "__main__":
    raise SystemExit(main())
