"""Rows as `data show` prints them."""


def turn(role, content, **extras):
    return {"role": role, "content": content, **extras}


def exchange(prompt, answer):
    return {"messages": [turn("user", prompt), turn("assistant", answer)]}
