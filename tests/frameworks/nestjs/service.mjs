// A NestJS microservice with default settings, which prints what its handler is called with.

import "reflect-metadata";

import { Controller, Module } from "@nestjs/common";
import { NestFactory } from "@nestjs/core";
import { Ctx, EventPattern, Payload, Transport } from "@nestjs/microservices";

class Orders {
  placed(order, context) {
    const id = context.getMessage().properties.messageId;
    console.log(`handled ${JSON.stringify({ id, order })}`);
  }
}

class Shop {}

// These are TypeScript's decorators, called as the functions that they are.
Payload()(Orders.prototype, "placed", 0);
Ctx()(Orders.prototype, "placed", 1);
EventPattern("Placed")(Orders.prototype, "placed", Object.getOwnPropertyDescriptor(Orders.prototype, "placed"));
Controller()(Orders);
Module({ controllers: [Orders] })(Shop);

const options = { urls: [process.env.AMQP_URL], queue: "nest" };
const service = await NestFactory.createMicroservice(Shop, { transport: Transport.RMQ, options });
await service.listen();
