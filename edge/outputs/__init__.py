"""The outputs of the appliance to the plant: Modbus TCP and relays."""
