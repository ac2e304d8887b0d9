"""The commands, by task. Listing them imports none of them."""

# A command's module, and the first sentence of its help. It is the function `<name>_command` there.
BY_TASK = {
    "Start": {
        "init": ("init", "Start a small working project, here or in DIR."),
        "demo": ("demo", "Run the example twice, then deliver a revision."),
        "doctor": ("doctor", "Check the set-up, and say how to fix each fault."),
    },
    "Run": {
        "plan": ("plan", "Show what each slot needs, and why."),
        "materialize": ("runs", "Bring datasets up to date, upstream first."),
        "replay": ("runs", "Derive published versions again, and compare."),
        "invalidate": ("decisions", "Make the next run execute the body."),
        "accept": ("accept", "Record that today's code gives the published versions."),
        "events": ("events", "Submit, list and withdraw the revisions of sources."),
    },
    "Inspect": {
        "status": ("status", "Show what is published, due, failed, held, rejected, frozen or undelivered."),
        "why": ("why", "Explain the last run, and what to do next."),
        "history": ("versions", "List a dataset's versions, oldest first."),
        "diff": ("versions", "Compare two versions: columns, row counts and changed rows."),
        "lineage": ("lineage", "Trace a dataset back to its source files."),
        "audit": ("records", "List the governance events: decisions, relabels, holds and rejections."),
    },
    "Take data out": {
        "get": ("versions", "Write a version to a new file."),
        "checkout": ("checkout", "Write the published versions to a folder, under readable names."),
        "export": ("records", "Write the key snapshot, or the telemetry, audit or replay records."),
    },
    "Decide": {
        "approve": ("approvals", "Show held results, then publish them."),
        "reject": ("approvals", "Turn held results down."),
        "rollback": ("decisions", "Go back to an earlier version."),
        "freeze": ("controls", "Stop new publications of one dataset, or of all."),
        "unfreeze": ("controls", "Lift the freeze on one dataset, or the one on all."),
        "takedown": ("erasure", "Take a dataset, and all that was built from it, out of public view."),
        "purge": ("erasure", "Erase an artifact's bytes permanently, and keep the record of it."),
    },
    "Try a change": {
        "branch": ("branch", "List, stage and delete branches."),
    },
    "Watch reliability": {
        "report": ("report.command", "Write the state of every pipeline as one HTML page."),
        "slo": ("reliability", "Show each objective, its remaining budget and its burn rate."),
        "gate": ("reliability", "For CI: exit 1, with the causes, unless promotion is safe."),
        "override": ("controls", "Let a pipeline publish for a while with a red budget."),
    },
    "Maintain": {
        "outbox": ("outbox", "See and deliver the events that the sinks have not had."),
        "places": (
            "erasure",
            "List where public copies go, and the former places that could not be cleared.",
        ),
        "verify": ("maintenance", "Check the journal, heads, lineage, mirrors and all that is public."),
        "restore": (
            "maintenance",
            "Rebuild an empty ledger from the store's WAL, or bring an old one up to date.",
        ),
        "gc": ("maintenance", "List, and with --yes remove, what nothing needs."),
    },
}
MODULES = {name: module for task in BY_TASK.values() for name, (module, _) in task.items()}
