"""The present state of the fleet, from which the web UI and every other interface are derived."""
