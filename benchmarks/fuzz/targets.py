"""The fuzz targets, by the name that run.py takes."""

import events
import lock_folder
import network
import records
import results
import settings
import sources
import state
import terminal
import transcripts
from target import Target

CLASSES = [
    *(records.JournalTarget, records.ForgeryTarget, records.ReceiptTarget, records.ExportTarget),
    *(events.FramesTarget, events.EventsTarget),
    *(network.ProxyTarget, network.RepliesTarget, network.BodiesTarget, network.PromptsTarget),
    *(transcripts.TranscriptsTarget, transcripts.CostsTarget, sources.JavaScriptTarget, sources.PythonTarget),
    *(results.MetricsTarget, results.TensorBoardTarget, results.FiguresTarget),
    *(results.JUnitTarget, results.RunnersTarget),
    *(lock_folder.HoldsTarget, lock_folder.LedgerTarget, terminal.ScreenTarget, terminal.AttachTarget),
    *(settings.PolicyTarget, settings.DotenvTarget, settings.AgentsTarget, settings.ToolsTarget),
    *(state.AcceptanceTarget, state.JobsTarget, state.UndoTarget, state.GitTarget),
]
TARGETS: dict[str, type[Target]] = {cls.__name__.removesuffix("Target").lower(): cls for cls in CLASSES}
