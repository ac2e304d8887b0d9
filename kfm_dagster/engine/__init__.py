"""The lifecycle of an operation, and the decisions that operators take. It knows no orchestrator."""
