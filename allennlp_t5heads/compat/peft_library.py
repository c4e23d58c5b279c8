"""peft, which takes seconds to import and does not run on the classic stack."""

from types import ModuleType

from allennlp_t5heads.errors import InputError


def import_peft() -> ModuleType:
    try:
        import peft
    except ImportError as error:
        raise InputError(
            f"model.lora needs the peft library, which cannot be imported here ({error}). It runs "
            "on the current stack (Python 3.11 or later), not on the classic one. Train there, or "
            "remove model.lora; the trained archive works on both."
        ) from error
    return peft
