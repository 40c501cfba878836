import sys

from lowerbench.cli import main

if __name__ == "__main__":
    sys.exit(main())
