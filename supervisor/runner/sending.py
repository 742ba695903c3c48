"""One message through apprise, as a program: only a process can be ended when a service hangs.

The URL comes on standard input, where other users cannot see it.
"""

import json
import sys

REFUSED = 3

if __name__ == "__main__":
    import apprise

    asked = json.load(sys.stdin)
    service = apprise.Apprise(asset=apprise.AppriseAsset(app_id="supervisor", app_desc="supervisor"))
    sent = service.add(asked["url"]) and service.notify(
        asked["body"], asked["title"], notify_type=asked["kind"], body_format="text"
    )
    sys.exit(0 if sent else REFUSED)
