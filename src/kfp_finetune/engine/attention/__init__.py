"""Attention over a prefix trie, with one implementation for each kind of device."""
