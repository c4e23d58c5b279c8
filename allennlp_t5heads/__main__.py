"""`python -m allennlp_t5heads ...` is `allennlp ...` without need of the start-up hook."""

import sys

from allennlp.__main__ import run

if __name__ == "__main__":
    # A spawned worker first imports its parent's main module, unless that is named `__main__`.
    # Under the package's name it is imported, and brings the repairs with it.
    __spec__ = sys.modules["allennlp_t5heads"].__spec__
    run()
