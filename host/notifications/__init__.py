"""Notifications: detect conditions, queue them in a durable outbox, and send them by Apprise."""
