"""The Dagster side: decorator, IO manager, sensors, jobs and component."""
