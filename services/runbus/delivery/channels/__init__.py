"""The ways out of the outbox, and in from chat systems."""
