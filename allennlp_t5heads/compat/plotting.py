"""What the installed matplotlib can do."""


def shapes_text() -> bool:
    """Whether it joins and reorders letters, as Arabic and Devanagari need (3.11 and later)."""
    from matplotlib import ft2font

    return hasattr(ft2font, "__libraqm_version__")
