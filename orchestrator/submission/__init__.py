"""Runs a sweep as a Ray job. The Jobs API cannot download files, so results come back in the job's log."""
