"""Work in progress, under the same contract as `models`. Nothing else imports from here."""
