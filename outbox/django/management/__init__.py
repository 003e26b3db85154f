"""Django looks here for the commands of the app `outbox.django`."""
