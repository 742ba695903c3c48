from events import Events, Frames
from network import Bodies, Prompts, Proxy, Replies
from records import Export, Forgery, Journal, Receipt
from sources import JavaScript, Python
from target import Target
from transcripts import Transcripts

KINDS = [
    Journal,
    Forgery,
    Receipt,
    Export,
    Frames,
    Events,
    Proxy,
    Replies,
    Bodies,
    Prompts,
    Transcripts,
    JavaScript,
    Python,
]
TARGETS: dict[str, type[Target]] = {kind.__name__.lower(): kind for kind in KINDS}
