"""A model over HTTP. Only `allennlp t5heads serve` imports these files, and with them FastAPI."""

# AllenNLP imports every module of a plugin that it finds in the first place of a package's path.
__path__.insert(0, __file__)
