"""The OPC UA server over the fleet store. It needs the extra `opcua`."""
