"""Any torch optimizer, named in the config as `package.Class`, in any layout."""
