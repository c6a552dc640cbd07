"""Every use of private torch API, by topic, so that a new release has one place to break."""
