"""`python -m allennlp_t5heads ...` is `allennlp ...` without need of the start-up hook."""

from allennlp.__main__ import run

if __name__ == "__main__":
    run()
