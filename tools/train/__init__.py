"""The release train: plan, commit, build, tag and publish. See docs/releasing.md."""
