"""Posting a run's outcome to a webhook. The URL is a credential, so it is never logged."""

import html
import http.client
import json
import os
import re
import urllib.error
import urllib.request

from tenacity import Retrying, retry_if_exception, stop_after_attempt, wait_exponential

from kfp_finetune.core.locations import SECRETS_MOUNT, in_step_pod
from kfp_finetune.core.logs import duration, log
from kfp_finetune.errors import SettingsError
from kfp_finetune.records import Outcome

URL_FILE = SECRETS_MOUNT / "notify" / "url"
FIRST_PAUSE_SECONDS = 2.0


def webhook_url(notify: str) -> str:
    """Read the URL from the Secret or the environment variable that ``notify`` names."""
    url = (URL_FILE.read_text() if URL_FILE.is_file() else os.environ.get(notify, "")).strip()
    if not re.fullmatch(r"https?://[^\s@/]+\S*", url):
        fix = f"Set the environment variable {notify} to the webhook's URL."
        if in_step_pod():
            fix = f"Run kubectl create secret generic {notify} --from-literal=url=https://..."
        raise SettingsError(f"notify is {notify}, which holds no http or https URL. {fix}")
    return url


def post(outcome: Outcome, notify: str) -> None:
    """Post an outcome as JSON. A failure only logs a warning."""
    retrying = Retrying(
        retry=retry_if_exception(
            lambda error: getattr(error, "code", 500) in (429, *range(500, 600))
        ),
        stop=stop_after_attempt(3),
        wait=wait_exponential(multiplier=FIRST_PAUSE_SECONDS),
        reraise=True,
    )
    try:
        headers = {"Content-Type": "application/json", "User-Agent": "kfp-finetune"}
        request = urllib.request.Request(webhook_url(notify), _body(outcome), headers)
        retrying(urllib.request.urlopen, request, timeout=15).close()
    except SettingsError as error:
        log.warning("%s", error)
    except urllib.error.HTTPError as error:
        log.warning("The webhook in %s answered HTTP %d.", notify, error.code)
    except (OSError, ValueError, http.client.HTTPException) as error:
        log.warning("The webhook in %s cannot be reached (%s).", notify, type(error).__name__)


def _body(outcome: Outcome) -> bytes:
    """Return the record plus a ``text`` for chat tools. The result is left out: it has prompts."""
    text = (
        f"{outcome.name or outcome.run_id}: {outcome.status} after {duration(outcome.seconds)}. "
        f"{outcome.message:.1500}"
    )
    fields = outcome.model_dump(mode="json", exclude={"result", "was_concluded"})
    version = outcome.result.published_version if outcome.result else None
    # Slack reads <...> as a link or a mention, and asks for exactly this escaping.
    extras = {"text": html.escape(text, quote=False), "published_version": version}
    return json.dumps(fields | extras).encode()
