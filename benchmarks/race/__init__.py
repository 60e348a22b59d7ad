"""Steps and time to a held-out loss, with every optimizer tuned alike."""
