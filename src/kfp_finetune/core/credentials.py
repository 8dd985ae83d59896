"""The environment variables that hold credentials, and the redaction of their values."""

import os
import re

HF_SECRETS = ("HF_TOKEN",)
S3_SECRETS = ("AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY", "AWS_SESSION_TOKEN")
MLFLOW_SECRETS = ("MLFLOW_TRACKING_TOKEN", "MLFLOW_TRACKING_PASSWORD")
KFP_TOKEN = "KFP_TOKEN"
S3_KEYS = (*S3_SECRETS, "AWS_ENDPOINT_URL", "AWS_REGION")
"""The keys that are read from the Secret that ``s3_secret`` names."""


def redact(text: str) -> str:
    """Hide the credentials of this process, and those inside URLs."""
    for name in (*HF_SECRETS, *S3_SECRETS, *MLFLOW_SECRETS, KFP_TOKEN):
        secret = os.environ.get(name, "").strip()
        # A very short value would blank out ordinary words, and so give itself away.
        if len(secret) >= 8:
            text = text.replace(secret, f"<{name}>")
    text = re.sub(r"(?<=://)[^/\s@]+:[^/\s@]+@", "<credentials>@", text)
    return re.sub(r"(?i)((?:signature|credential|token)=)[^&\s'\"]+", r"\1<hidden>", text)
