// node-opcua as a test client. Each input line is [command, ...arguments] in JSON, and each
// output line that starts with "=" is the reply: {result} or {error}.
import { createInterface } from "node:readline";
import { OPCUACertificateManager } from "node-opcua-certificate-manager";
import * as ua from "node-opcua-client";

const certificateManager = new OPCUACertificateManager({
  rootFolder: process.argv[2],
  automaticallyAcceptUnknownCertificate: true,
  disableFileWatchers: true,
});
await certificateManager.initialize();
const connections = new Map();
const EVENT_FIELDS = [
  "ConditionId", "EventId", "EventType", "SourceName", "SourceNode", "ConditionName", "Message",
  "Severity", "Retain", "Quality", "Comment", "ClientUserId", "ActiveState.Id", "AckedState.Id",
  "SuppressedOrShelved", "ShelvingState.CurrentState", "ShelvingState.UnshelveTime",
];

function toJson(value) {
  if (value instanceof ua.NodeId) return value.toString();
  if (value instanceof ua.LocalizedText) return value.text ?? "";
  if (value instanceof ua.StatusCode) return value.name;
  if (Buffer.isBuffer(value)) return value.toString("hex");
  return Array.isArray(value) ? value.map(toJson) : value;
}

const describeValue = (data) => [toJson(data.value.value), data.statusCode.name];

function createClient({ mode = "SignAndEncrypt", policy = "Aes256_Sha256_RsaPss" } = {}) {
  return ua.OPCUAClient.create({
    applicationName: "pdwatch-test",
    clientCertificateManager: certificateManager,
    securityMode: mode,
    securityPolicy: policy,
    connectionStrategy: { maxRetry: 0 },
    requestedSessionTimeout: 600_000,
    // By default, the client closes a connection that has been idle for a minute.
    transportTimeout: 600_000,
    defaultTransactionTimeout: 120_000,
  });
}

const globalCommands = {
  async createCertificate() {
    const client = createClient();
    await client.createDefaultCertificate();
    return client.certificateFile;
  },

  async listEndpoints(url) {
    const client = createClient({ mode: "None", policy: "None" });
    await client.connect(url);
    const endpoints = await client.getEndpoints().finally(() => client.disconnect());
    return endpoints.map((endpoint) => [
      ua.MessageSecurityMode[endpoint.securityMode],
      endpoint.securityPolicyUri.split("#")[1],
      endpoint.userIdentityTokens.map((token) => ua.UserTokenType[token.tokenType]),
    ]);
  },

  async connect(url, { userName, password, ...security }) {
    const client = createClient(security);
    try {
      await client.connect(url);
      const identity = userName && { type: ua.UserTokenType.UserName, userName, password };
      const session = await client.createSession(identity || undefined);
      const id = connections.size;
      connections.set(id, { client, session, notifications: [] });
      return id;
    } catch (error) {
      await client.disconnect();
      throw error;
    }
  },
};

async function getSubscription(connection) {
  return (connection.subscription ??= await connection.session.createSubscription2({
    requestedPublishingInterval: 100,
    requestedLifetimeCount: 10_000,
    requestedMaxKeepAliveCount: 10,
    maxNotificationsPerPublish: 1000,
    publishingEnabled: true,
  }));
}

// The first argument of these is a result of `connect`.
const sessionCommands = {
  disconnect: ({ client }) => client.disconnect(),

  closeSession: ({ session }) => session.close(),

  async read({ session }, nodeIds) {
    return (await session.read(nodeIds.map((nodeId) => ({ nodeId })))).map(describeValue);
  },

  async readAnalogItem({ session }, nodeId) {
    const { engineeringUnits: unit, engineeringUnitsRange: range } =
      await ua.readUAAnalogItem(session, nodeId);
    return [unit && [unit.displayName.text, unit.unitId], [range.low, range.high]];
  },

  async browse({ session }, nodeId, referenceTypeId) {
    const description = { nodeId, referenceTypeId, includeSubtypes: true, resultMask: 63 };
    const { references } = await ua.browseAll(session, description);
    return Object.fromEntries(references.map((item) => [item.browseName.name, `${item.nodeId}`]));
  },

  async write({ session }, nodeId, dataType, value) {
    const data = { value: { dataType, value } };
    return toJson(await session.write({ nodeId, attributeId: ua.AttributeIds.Value, value: data }));
  },

  async call({ session }, objectId, method, typedArguments) {
    const inputArguments = typedArguments.map(([dataType, value]) => ({ dataType, value }));
    const methodId = ua.resolveNodeId(ua.MethodIds[method]);
    return toJson((await session.call({ objectId, methodId, inputArguments })).statusCode);
  },

  async acknowledge({ session }, conditionId, eventId, comment) {
    const bytes = Buffer.from(eventId, "hex");
    return toJson(await ua.acknowledgeCondition(session, conditionId, bytes, comment));
  },

  async monitorValue(connection, nodeId, deadband) {
    const filter = new ua.DataChangeFilter({
      trigger: ua.DataChangeTrigger.StatusValue,
      deadbandType: ua.DeadbandType.Absolute,
      deadbandValue: deadband,
    });
    const item = ua.ClientMonitoredItem.create(
      await getSubscription(connection),
      { nodeId, attributeId: ua.AttributeIds.Value },
      { queueSize: 10, filter },
    );
    item.on("changed", (data) => connection.notifications.push(describeValue(data)));
  },

  // As in node-opcua's own alarm list, the filter names a supertype of the conditions.
  async monitorEvents(connection, nodeId) {
    const subscription = await getSubscription(connection);
    const filter = ua.constructEventFilter(EVENT_FIELDS, ua.ofType("AcknowledgeableConditionType"));
    const item = await subscription.monitor(
      { nodeId, attributeId: ua.AttributeIds.EventNotifier },
      { queueSize: 1, filter },
      ua.TimestampsToReturn.Both,
    );
    item.on("changed", (fields) => {
      const entries = EVENT_FIELDS.map((name, index) => [name, toJson(fields[index].value)]);
      connection.notifications.push(Object.fromEntries(entries));
    });
    return subscription.subscriptionId;
  },

  refresh: async ({ session }, id) => toJson(await ua.callConditionRefresh(session, id)),

  takeNotifications: ({ notifications }) => notifications.splice(0),

  async listAlarms({ session }) {
    const list = await ua.installAlarmMonitoring(session);
    return list.alarms().map(({ fields }) => toJson(fields.sourceName.value));
  },
};

for await (const line of createInterface({ input: process.stdin })) {
  const [command, first, ...rest] = JSON.parse(line);
  const reply = await Promise.try(() =>
    command in globalCommands
      ? globalCommands[command](first, ...rest)
      : sessionCommands[command](connections.get(first), ...rest),
  ).then(
    (result) => ({ result: result ?? null }),
    (error) => ({ error: error.message }),
  );
  console.log(`=${JSON.stringify(reply)}`);
}
process.exit(0);
