import logging

from django.test import TestCase

from .receiver import Receiver


class ReceiverTestCase(TestCase):
    def setUp(self) -> None:
        self.receiver = self.enterContext(Receiver())
        logging.disable()  # these tests fail jobs on purpose
        self.addCleanup(logging.disable, logging.NOTSET)
