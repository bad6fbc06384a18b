def names_it(completions, answer, **kwargs):
    """Partial credit: the right city is there, and the fewer other words the better."""
    return [(city in text) / max(1, len(text.split())) for text, city in zip(completions, answer, strict=True)]
