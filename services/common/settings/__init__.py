"""Every setting, declared once. Its flag, its help and its row in docs/settings.md come from here."""
