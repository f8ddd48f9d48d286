"""From checkpoint to ranked deployment: submissions, the release pipeline, deployers, the gateway and the arena."""
