"""Attention over a prefix trie. ``base`` explains the idea, and the others implement it."""
