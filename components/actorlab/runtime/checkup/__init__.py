"""What `actorlab doctor` checks. Each check says what it found, or raises a fault with its fix."""
