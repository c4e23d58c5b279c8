"""Chooses the dependencies by Python version, and installs the start-up hook and the configs."""

from pathlib import Path

from setuptools import find_packages, setup
from setuptools.command.build_py import build_py

BOTH_STACKS = [
    "filelock",
    "huggingface-hub",
    "ijson",
    "matplotlib",
    "more-itertools",
    "openpyxl",
    "protobuf",
    "python-calamine>=0.4",
    "pyarrow>=7",
    "regex",
    "rouge-score>=0.1.2",
    "sacrebleu>=2.0",
    "safetensors",
    "scipy>=1.4",
    "sentencepiece",
    "setuptools<81",  # allennlp-models imports py-rouge, which needs pkg_resources
    "tokenizers",
    "tqdm",
]

CLASSIC_STACK = [
    "allennlp==2.10.1",
    "allennlp-models==2.10.1",
    "transformers>=4.20",
    "numpy<2",  # torch 1.12 and spaCy 3.3 were built against numpy 1
    "pyarrow<21",  # the `datasets` that fits AllenNLP's pins cannot import with a later one
]

# AllenNLP's pins cannot be met here, so it is installed with --no-deps and we list what it imports.
CURRENT_STACK = [
    "torch>=2.6",
    "torchvision",
    "transformers>=5,<6",
    "base58",
    "cached-path",
    "conllu",
    "datasets",
    "dill",
    "fairscale",
    "ftfy",
    "h5py",
    "jsonnet",
    "lmdb",
    "nltk",
    "peft",
    "py-rouge",
    "pytest",
    "sacremoses",
    "scikit-learn",
    "spacy",
    "tensorboardX",
    "termcolor",
    "word2number",
]


class BuildWithHookAndConfigs(build_py):
    """Adds the two things that lie outside the package in a checkout."""

    def run(self) -> None:
        super().run()
        if self.editable_mode:
            # An editable wheel drops the build folder; `install_lib` is the wheel's own root.
            root = Path(self.get_finalized_command("install").install_lib)
        else:
            root = Path(self.build_lib)
            self.copy_tree("training_configs", str(root / "allennlp_t5heads" / "training_configs"))
        self.copy_file("allennlp_t5heads.pth", str(root / "allennlp_t5heads.pth"))


readme = Path(__file__).with_name("README.md")

setup(
    name="allennlp_t5heads",
    version="0.1.0",
    description="Train and run any T5-family checkpoint, mT5 included, with AllenNLP",
    long_description=readme.read_text(encoding="utf-8") if readme.exists() else "",
    long_description_content_type="text/markdown",
    license="Apache-2.0",
    python_requires=">=3.8",
    package_dir={"": "."},  # an editable install is then a plain path, which costs no start-up time
    packages=find_packages(include=["allennlp_t5heads", "allennlp_t5heads.*"]),
    py_modules=["allennlp_t5heads_deferral", "allennlp_t5heads_hook"],
    package_data={"": ["*.html", "*.js", "*.css", "*/*.html", "*/*.js", "*/*.css"]},
    install_requires=[
        *BOTH_STACKS,
        *(f'{name}; python_version < "3.11"' for name in CLASSIC_STACK),
        *(f'{name}; python_version >= "3.11"' for name in CURRENT_STACK),
        'typing-extensions<4.6; python_version < "3.10"',  # later ones break spaCy's pydantic 1.8
        'lmdb<1.7; python_version < "3.9"',  # later ones install on Python 3.8, but do not import
    ],
    extras_require={
        "test": ["hypothesis", "pytest", "pytest-xdist", "setuptools>=64", "wheel"],
        "lint": ["mypy", "ruff"],
        "bench": ["ctranslate2", "psutil"],
    },
    cmdclass={"build_py": BuildWithHookAndConfigs},
)
