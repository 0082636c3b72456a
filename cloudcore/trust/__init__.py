"""Who may speak to the cloud: the CA, join tokens and enrolment."""
