"""Chooses the dependencies, builds the engine, and installs the start-up hook and the configs."""

import hashlib
import os
import platform
from pathlib import Path

from setuptools import Extension, find_packages, setup
from setuptools.command.build_ext import build_ext
from setuptools.command.build_py import build_py

BOTH_STACKS = [
    "filelock",
    "huggingface-hub",
    "matplotlib",
    "more-itertools",
    "openpyxl",
    "protobuf",
    "python-calamine>=0.4",
    "pyarrow>=10",
    "regex",
    "rouge-score>=0.1.2",
    "sacrebleu>=2.0",
    "safetensors",
    "scipy>=1.4",
    "sentencepiece",
    "sentencex>=0.6",
    "setuptools<81",  # allennlp-models imports py-rouge, which needs pkg_resources
    "tokenizers<1",  # 1.0 has another interface, which transformers does not support either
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
    "fastapi",
    "ftfy",
    "h5py",
    "jsonnet",
    "llguidance>=1.9",
    "lmdb",
    "nltk",
    "peft",
    "prometheus-client",
    "pydantic>=2",
    "py-rouge",
    "pytest",
    "sacremoses",
    "scikit-learn",
    "spacy",
    "tensorboardX",
    "termcolor",
    "uvicorn",
    "word2number",
]


ENGINE = Path("allennlp_t5heads", "engine")
ENGINE_FILES = sorted(ENGINE.glob("*.[ch]"))
# Without contraction, the compiler cannot round one size of tile differently from another.
C_FLAGS = "-std=c11 -O2 -ftree-vectorize -g0 -Wall -Wextra -pthread -fvisibility=hidden".split()
C_FLAGS += ["-ffp-contract=off", "-fno-math-errno", "-fno-strict-aliasing"]
X86 = {
    "avx2": "-mavx2 -mfma",
    "avx512": "-mavx512f -mavx512bw -mavx512dq -mavx512vl -mavx512vnni -mfma",
}
ARM = {"neon": "-march=armv8.2-a+dotprod"}
INSTRUCTIONS = {"x86_64": X86, "amd64": X86, "aarch64": ARM, "arm64": ARM}
# A universal Python would compile each build for both kinds of Mac, and one would fail.
THIS_MACHINE = ["-arch", platform.machine()] if platform.system() == "Darwin" else []


def engine_builds() -> list:
    """One for each instruction set of this kind of processor. Any may fail: torch can stand in."""
    return [
        Extension(
            f"allennlp_t5heads.engine.{kernels}",
            [path.as_posix() for path in ENGINE_FILES if path.suffix == ".c"],
            define_macros=[(f"KERNELS_{kernels}", None)],
            extra_compile_args=C_FLAGS + THIS_MACHINE + flags.split(),
            extra_link_args=["-pthread", *THIS_MACHINE],
            libraries=["m"],
            optional=True,
        )
        for kernels, flags in {"portable": "", **INSTRUCTIONS.get(platform.machine(), {})}.items()
    ]


class BuildEngine(build_ext):
    """Plain libraries for ctypes. They use neither Python nor torch, so they suit every version."""

    def get_ext_filename(self, fullname: str) -> str:
        # engine/library.py looks for this digest, so it never loads a build of other sources.
        digest = hashlib.sha256(b"".join(path.read_bytes() for path in ENGINE_FILES)).hexdigest()
        return f"{fullname.replace('.', os.sep)}.{digest[:12]}.so"

    def build_extensions(self) -> None:
        self.parallel = None  # The builds share their object files' names.
        super().build_extensions()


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
    packages=[*find_packages(include=["allennlp_t5heads*"]), "allennlp_t5heads.serving"],
    py_modules=["allennlp_t5heads_deferral", "allennlp_t5heads_hook"],
    package_data={"": ["*.html", "*.js", "*.css", "*.c", "*.h", "*/*.html", "*/*.js", "*/*.css"]},
    install_requires=[
        *BOTH_STACKS,
        *(f'{name}; python_version < "3.11"' for name in CLASSIC_STACK),
        *(f'{name}; python_version >= "3.11"' for name in CURRENT_STACK),
        'typing-extensions<4.6; python_version < "3.10"',  # later ones break spaCy's pydantic 1.8
        'lmdb<1.7; python_version < "3.9"',  # later ones install on Python 3.8, but do not import
    ],
    extras_require={
        "test": [
            'openai; python_version >= "3.11"',
            'schemathesis>=4; python_version >= "3.11"',
            "hypothesis",
            'jsonschema; python_version >= "3.11"',
            "pytest",
            "pytest-xdist",
            "setuptools>=64",
            "wheel",
        ],
        "lint": ["clang-format", "mypy", "ruff"],
        "bench": ["ctranslate2", "psutil"],
    },
    ext_modules=engine_builds(),
    cmdclass={"build_py": BuildWithHookAndConfigs, "build_ext": BuildEngine},
    options={"bdist_wheel": {"py_limited_api": "cp38"}},
)
