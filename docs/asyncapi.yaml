asyncapi: 3.0.0
info:
  title: user-activity
  version: 0.2.0
  description: >-
    The topics that user-activity reads and writes. UA_KAFKA_PREFIX, if set, precedes every address. Delivery is at
    least once, so drop duplicates by MessageId. Later versions can add fields, headers and reasons.
defaultContentType: application/json

channels:
  signIns:
    address: pin.identity.sign-ins.v1
    messages:
      userSignedIn: {$ref: "#/components/messages/userSignedIn"}
  sessionLinked:
    address: pin.user-activity.session-linked.v1
    messages:
      sessionLinked: {$ref: "#/components/messages/sessionLinked"}
  sessionEnded:
    address: pin.user-activity.session-ended.v1
    messages:
      sessionEnded: {$ref: "#/components/messages/sessionEnded"}
  viewEnded:
    address: pin.user-activity.property-object-view-ended.v1
    messages:
      viewEnded: {$ref: "#/components/messages/viewEnded"}
  deadLetters:
    address: pin.user-activity.sign-ins-dlq.v1
    messages:
      deadLetter: {$ref: "#/components/messages/deadLetter"}

operations:
  receiveSignIn:
    action: receive
    channel: {$ref: "#/channels/signIns"}
    bindings:
      kafka:
        groupId: {type: string, enum: [pin-user-activity-sign-ins]}
  sendSessionLinked:
    action: send
    channel: {$ref: "#/channels/sessionLinked"}
  sendSessionEnded:
    action: send
    channel: {$ref: "#/channels/sessionEnded"}
  sendViewEnded:
    action: send
    channel: {$ref: "#/channels/viewEnded"}
  sendDeadLetter:
    action: send
    channel: {$ref: "#/channels/deadLetters"}

components:
  messages:
    userSignedIn:
      summary: A user signed in on a device. The key is UserId.
      description: >-
        This is the recommended form. The consumer also accepts the envelopes that docs/events.md lists. Check a value
        with `user-activity event check`.
      headers:
        type: object
        properties:
          CorrelationId: {type: string, maxLength: 200}
          traceparent: {$ref: "#/components/schemas/traceparent"}
          tracestate: {type: string, maxLength: 512}
      payload:
        type: object
        required: [MessageId, CreatedAt, UserId, AnonymousId]
        properties:
          MessageId: {type: string, maxLength: 200, description: Unique per sign-in. It is the idempotency key.}
          EventType: {type: string, examples: [pin.identity.user-signed-in]}
          CreatedAt: {$ref: "#/components/schemas/time"}
          Version: {const: 1}
          AggregateType: {const: User}
          AggregateId: {$ref: "#/components/schemas/guid"}
          UserId: {$ref: "#/components/schemas/guid"}
          AnonymousId: {$ref: "#/components/schemas/guid"}
          OccurredAt: {$ref: "#/components/schemas/time"}
          SignInMethod: {type: string, enum: [Sms, Password, PinCode]}
          SessionId: {type: string, description: The identity service's session. It is only logged.}

    sessionLinked:
      summary: A guest's session was linked to a user. The key is SessionId.
      headers: {$ref: "#/components/schemas/eventHeaders"}
      payload:
        allOf:
          - $ref: "#/components/schemas/event"
          - type: object
            required: [LinkedAt]
            properties:
              EventType: {const: pin.user-activity.session-linked}
              AggregateType: {const: Session}
              UserId: {$ref: "#/components/schemas/guid"}
              LinkedAt: {$ref: "#/components/schemas/time"}

    sessionEnded:
      summary: A session ended. The key is SessionId.
      headers: {$ref: "#/components/schemas/eventHeaders"}
      payload:
        allOf:
          - $ref: "#/components/schemas/event"
          - $ref: "#/components/schemas/period"
          - type: object
            required: [Reason]
            properties:
              EventType: {const: pin.user-activity.session-ended}
              AggregateType: {const: Session}
              Reason: {type: string, enum: [UserSwitched, Inactivity, SignedOut, MaxDuration]}

    viewEnded:
      summary: A view of a listing ended with its session. The key is ViewId.
      headers: {$ref: "#/components/schemas/eventHeaders"}
      payload:
        allOf:
          - $ref: "#/components/schemas/event"
          - $ref: "#/components/schemas/period"
          - type: object
            required: [ViewId, PropertyObjectId]
            properties:
              EventType: {const: pin.user-activity.property-object-view-ended}
              AggregateType: {const: PropertyObjectView}
              ViewId: {$ref: "#/components/schemas/guid"}
              PropertyObjectId: {$ref: "#/components/schemas/guid"}

    deadLetter:
      summary: A record of the sign-in topic that could not be applied.
      contentType: application/octet-stream
      headers:
        type: object
        description: The original record's headers are kept beside these.
        required: [x-dlq-error-code, x-dlq-reason, x-source-topic, x-original-partition, x-original-offset]
        properties:
          x-dlq-error-code:
            type: string
            enum: [null-value, too-large, invalid-json, not-an-object, invalid-user-id, invalid-time, unexpected-error]
          x-dlq-reason: {type: string, maxLength: 1000}
          x-source-topic: {type: string}
          x-original-partition: {type: string, pattern: "^[0-9]+$"}
          x-original-offset: {type: string, pattern: "^[0-9]+$"}
      payload:
        type: string
        format: binary
        description: The original value, byte for byte. A null value becomes empty.

  schemas:
    guid: {type: string, format: uuid}
    time: {type: string, format: date-time}
    traceparent: {type: string, pattern: "^00-[0-9a-f]{32}-[0-9a-f]{16}-[0-9a-f]{2}$"}
    event:
      type: object
      required: [MessageId, EventType, CreatedAt, Version, AggregateType, AggregateId, SessionId, AnonymousId, UserId]
      properties:
        MessageId: {$ref: "#/components/schemas/guid"}
        EventType: {type: string}
        CreatedAt: {$ref: "#/components/schemas/time"}
        Version: {const: 1}
        AggregateType: {type: string}
        AggregateId: {$ref: "#/components/schemas/guid"}
        SessionId: {$ref: "#/components/schemas/guid"}
        AnonymousId: {$ref: "#/components/schemas/guid"}
        UserId: {type: [string, "null"], format: uuid, description: Null for a guest.}
    period:
      type: object
      required: [StartedAt, EndedAt, Duration]
      properties:
        StartedAt: {$ref: "#/components/schemas/time"}
        EndedAt: {$ref: "#/components/schemas/time"}
        Duration:
          type: string
          pattern: '^([0-9]+\.)?[0-9]{2}:[0-9]{2}:[0-9]{2}(\.[0-9]{7})?$'
          description: A .NET TimeSpan, from the start to the last activity.
    eventHeaders:
      type: object
      required: [MessageId, EventType, CorrelationId, traceparent]
      properties:
        MessageId: {$ref: "#/components/schemas/guid"}
        EventType: {type: string}
        CorrelationId: {type: string}
        traceparent: {$ref: "#/components/schemas/traceparent"}
        tracestate: {type: string}
