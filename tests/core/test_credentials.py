"""Hiding credentials in logs."""

from kfp_finetune.core.credentials import redact


def test_secrets_are_hidden_in_anything_that_is_logged(monkeypatch):
    monkeypatch.setenv("HF_TOKEN", "hf_abcdefgh\n")

    line = redact("Bearer hf_abcdefgh https://me:pw@host/f?X-Amz-Signature=c0ffee&part=1")

    assert line == "Bearer <HF_TOKEN> https://<credentials>@host/f?X-Amz-Signature=<hidden>&part=1"
