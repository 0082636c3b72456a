"""What runs inside the containers of docker-compose.yml, whose names and paths it uses."""
